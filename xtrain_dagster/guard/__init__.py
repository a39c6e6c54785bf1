"""Who may use the ports of the UI, `xtrain serve` and the job API."""
