# kubectl apply -k packaging/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: perfbpfd
resources: [namespace.yaml, daemonset.yaml]

# Set newName to where you have pushed the image.
images:
  - {name: perfbpfd, newName: localhost/perfbpfd, newTag: 0.2.0}

# Its name stays the same, so a change reloads the pods that run. New pods would start their counters afresh.
configMapGenerator:
  - name: perfbpfd
    files: [perfbpfd.yaml]
    options: {disableNameSuffixHash: true}
