# No value is shipped. `xtrain k8s` makes up the first two.

# DAGSTER_PG_PASSWORD
apiVersion: v1
kind: Secret
metadata:
  name: xtrain-postgres
---
# XTRAIN_API_TOKEN for the UI and the job API, and XTRAIN_API_KEY for a release's own Deployment
apiVersion: v1
kind: Secret
metadata:
  name: xtrain-api
---
# Each key becomes a variable of every pod: HF_TOKEN, a webhook's address, publishers' keys.
apiVersion: v1
kind: Secret
metadata:
  name: xtrain-credentials
