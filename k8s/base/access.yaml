apiVersion: v1
kind: ServiceAccount
metadata:
  name: xtrain
---
# Workers run users' code, and have no business with the API server.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: xtrain-worker
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: xtrain
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, delete]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [get]}
  # dagster-k8s deletes a run's pod itself, and quotes the log of one that failed to start.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - apiGroups: [""]
    resources: [podtemplates]
    resourceNames: [xtrain-run, xtrain-worker]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: xtrain
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: xtrain}
subjects:
  - {kind: ServiceAccount, name: xtrain}
---
# The code server and torchrun have no login, and no pod needs the UI. The API is left open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: xtrain
spec:
  podSelector:
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [xtrain-code, xtrain-daemon, xtrain-webserver, xtrain-postgres, xtrain-run]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - key: app.kubernetes.io/name
                operator: In
                values: [xtrain-code, xtrain-daemon, xtrain-webserver, xtrain-api, xtrain-run]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: xtrain-worker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: xtrain-worker}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: xtrain-worker}
