# A pod that reads the informer as itself, with the rights to do that and nothing more.
apiVersion: v1
kind: ServiceAccount
metadata: {name: subscriber, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: subscriber}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: bayplan-reader}
subjects: [{kind: ServiceAccount, name: subscriber, namespace: default}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: read-ca, namespace: bayplan-system}
rules: [{apiGroups: [""], resources: [configmaps], resourceNames: [bayplan-ca], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: subscriber, namespace: bayplan-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: read-ca}
subjects: [{kind: ServiceAccount, name: subscriber, namespace: default}]
---
apiVersion: v1
kind: Pod
metadata: {name: subscriber, namespace: default}
spec:
  serviceAccountName: subscriber
  restartPolicy: Never
  containers:
    - name: main
      image: bayplan-informer  # Your build of it, or any image that has the bayplan package.
      command: [/opt/bayplan/bin/python, -c]
      args:
        - |
          import asyncio
          from bayplan.informer.client import connect

          async def main():
              async with connect(namespace="bayplan-system") as informer:
                  for node in await informer.nodes():
                      print(node.name, [pod.name for pod in node.pods])

          asyncio.run(main())
      env:
        - {name: BAYPLAN_INFORMER_ADDRESS, value: "bayplan-informer.bayplan-system.svc:7443"}
        - {name: BAYPLAN_INFORMER_TOKEN_FILE, value: /run/informer/token}
      volumeMounts: [{name: token, mountPath: /run/informer}]
  volumes:
    - name: token
      projected:
        sources: [{serviceAccountToken: {audience: bayplan-informer, path: token}}]
