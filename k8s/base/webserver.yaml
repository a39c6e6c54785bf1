apiVersion: apps/v1
kind: Deployment
metadata:
  name: xtrain-webserver
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: xtrain-webserver}
  template:
    metadata:
      labels: {app.kubernetes.io/name: xtrain-webserver}
    spec:
      containers:
        - name: xtrain
          args: [xtrain, up, --ui-only, --host=0.0.0.0, --port=3000]
          env:
            - name: XTRAIN_API_TOKEN
              valueFrom:
                secretKeyRef: {name: xtrain-api, key: XTRAIN_API_TOKEN}
          ports:
            - {name: http, containerPort: 3000}
          startupProbe:
            httpGet: {path: /server_info, port: 3000}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /server_info, port: 3000}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /server_info, port: 3000}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: xtrain-webserver
spec:
  selector: {app.kubernetes.io/name: xtrain-webserver}
  ports:
    - {port: 3000}
