"""The command and the manifest that serve a release."""
