"""Writing the manifests of an installation, for `xtrain k8s`."""
