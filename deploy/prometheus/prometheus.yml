# In Compose and in Kubernetes alike, these two names resolve to the address of every replica.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tokenmill-gateway
    authorization: {credentials_file: /run/secrets/api_key}
    dns_sd_configs:
      - {names: [gateway-replicas], type: A, port: 8000}

  - job_name: tokenmill-worker
    dns_sd_configs:
      - {names: [worker-replicas], type: A, port: 9720}
