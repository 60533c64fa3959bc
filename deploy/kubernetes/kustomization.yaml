# kubectl apply --kustomize deploy/kubernetes, once the secret in docs/deploy.md exists.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenmill
resources: [redis.yaml, gateway.yaml, worker.yaml, scaling.yaml, scraping.yaml]
images:
  - {name: tokenmill-gateway, newName: registry.example/tokenmill-gateway, newTag: 0.1.0}
  - {name: tokenmill-worker-cuda, newName: registry.example/tokenmill-worker-cuda, newTag: 0.1.0}
patches:
  - path: restricted.yaml
    target: {group: apps}
