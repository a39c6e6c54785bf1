"""One small publisher for each remote destination."""
