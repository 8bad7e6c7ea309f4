apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: bayplan-cluster-service
description: Outlasts ordinary pods, and evicts none, since no pod's start depends on it.
value: 1000000
preemptionPolicy: Never
