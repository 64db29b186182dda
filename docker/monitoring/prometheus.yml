scrape_configs:
  - job_name: houghnet
    scrape_interval: 10s
    static_configs:
      - targets: ["server:8000"]
