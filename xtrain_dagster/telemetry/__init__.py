"""Where a training run's time went: nv-one-logger's metrics, as OpenTelemetry spans."""
