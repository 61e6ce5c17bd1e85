# For clusters with the Prometheus Operator, after the folder above: kubectl apply -k packaging/kubernetes/podmonitor
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: perfbpfd
resources: [podmonitor.yaml]
