"""The manifests and the image, under the real programs of Kubernetes. `make test-kubernetes` runs these."""
