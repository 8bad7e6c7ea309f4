groups:
  - name: bayplan
    rules:
      - alert: BayplanServiceDown
        expr: up{job=~"bayplan-.+"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.job }} on {{ $labels.node }} does not answer.
      - alert: BayplanInventoryRefused
        expr: bayplan_inventory_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }} on {{ $labels.node }} refused the inventory and keeps the last good
            one. Its log has the reason.
      - alert: BayplanDeviceUnhealthy
        # The first metric names the resource, but only podresources has it, and it counts a
        # cordoned device too.
        expr: >-
          (bayplan_resource_unhealthy > 0 unless on (node) bayplan_attention{kind="device-cordoned"} > 0)
          or on (node) sum by (node) (bayplan_attention{kind=~"device-lost|device-unhealthy"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} of {{ or $labels.resource "the devices" }} on {{ $labels.node }} are
            unhealthy.
      - alert: BayplanDeviceStillCordoned
        # A cordon is an operator's own doing, but is easily forgotten.
        expr: sum by (node) (bayplan_attention{kind="device-cordoned"}) > 0
        for: 24h
        labels: {severity: info}
        annotations:
          summary: >-
            A device on {{ $labels.node }} has been cordoned for a day; run bayplan status.
      - alert: BayplanReportStale
        expr: bayplan_podresources_source_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            podresources on {{ $labels.node }} cannot reach {{ $labels.source }}, so who holds what
            may be out of date.
      - alert: BayplanPodRefused
        expr: bayplan_attention{kind="pod-refused"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} pods on {{ $labels.node }} are refused their CPUs or memory; run bayplan status.
      - alert: BayplanNeedsAttention
        # Every kind that has no alert of its own.
        expr: >-
          bayplan_attention{kind!~"pod-refused|device-(lost|unhealthy|cordoned)|inventory-refused"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }} on {{ $labels.node }} reports {{ $labels.kind }}; run bayplan status.
      - alert: BayplanClaimsNeedAttention
        expr: bayplan_dra_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The DRA driver on {{ $labels.node }} reports a problem; run bayplan doctor.
      - alert: BayplanRuntimeDisconnected
        expr: bayplan_orm_nri_connected == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The ORM on {{ $labels.node }} has no NRI connection, so containers are pinned only
            after they start.
      - alert: BayplanCpusetsNotEnforced
        expr: increase(bayplan_orm_cgroup_errors_total[10m]) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: >-
            The ORM on {{ $labels.node }} cannot change cgroups, so exclusive CPUs may be shared.
      - alert: BayplanRedisUnreachable
        expr: bayplan_redis_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }} on {{ $labels.node }} cannot reach Redis. Pods are unaffected; the
            cluster view is stale.
      - alert: BayplanInformerUnreachable
        expr: bayplan_report_stream_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.job }} on {{ $labels.node }} cannot send its report to the informer. Pods are
            unaffected; the cluster view is stale.
      - alert: BayplanInformerBehind
        expr: bayplan_informer_unsynced_nodes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The informer at {{ $labels.instance }} has not caught up with {{ $value }} nodes.
      - alert: BayplanTaskFailing
        expr: increase(bayplan_task_restarts_total[10m]) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The task {{ $labels.task }} of {{ $labels.job }} on {{ $labels.node }} keeps failing.
