telemetry:
  enabled: false
nux:
  enabled: false

storage:
  postgres:
    postgres_db:
      scheme: postgresql+psycopg2  # SQLAlchemy 2.1 would look for psycopg 3.
      hostname: {env: DAGSTER_PG_HOST}
      port: {env: DAGSTER_PG_PORT}
      username: dagster
      password: {env: DAGSTER_PG_PASSWORD}
      db_name: dagster

run_launcher:
  module: xtrain_dagster.resources.k8s.runs
  class: RunLauncher
  config:
    job_namespace: {env: XTRAIN_K8S_NAMESPACE}
    service_account_name: xtrain
    dagster_home: {env: DAGSTER_HOME}
    instance_config_map: xtrain-dagster
    # A run's tags may ask for more memory and change nothing else.
    only_allow_user_defined_k8s_config_fields:
      container_config: {resources: true}

concurrency:
  runs:
    max_concurrent_runs: 10
    tag_concurrency_limits:
      - {key: xtrain/job, limit: 2}

run_monitoring:
  enabled: true
  poll_interval_seconds: 30
  start_timeout_seconds: 1800  # A ROCm image is slow to pull.
  free_slots_after_run_end_seconds: 60

# Workers write their own logs to $XTRAIN_HOME/logs.
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager

python_logs:
  python_log_level: INFO

retention:
  schedule:
    purge_after_days: 90
  sensor:
    purge_after_days: {skipped: 1, failure: 30, success: 90}
