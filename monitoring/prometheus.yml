global:
  scrape_interval: 15s

scrape_configs:
  # Docker's name service gives an address for each replica.
  - job_name: tokenmill
    dns_sd_configs:
      - names: [worker, worker-cpu]
        type: A
        port: 9400
