# docker compose up                       the service on GPU 0 (HOUGHNET_GPU chooses another)
# docker compose up cpu                   the service without a GPU
# docker compose --profile monitoring up  with Prometheus and Grafana
# docker compose run --rm train train --data data/mine --out runs/mine
#
# Every port is published on loopback only. See docs/deployment.md before you change that.

x-gpu: &gpu
  resources:
    reservations:
      devices:
        - driver: nvidia
          device_ids: ["${HOUGHNET_GPU:-0}"]
          capabilities: [gpu]

x-server: &server
  ports: ["127.0.0.1:8000:8000"]
  environment:
    HOUGHNET_API_KEY: ${HOUGHNET_API_KEY:-}
    HOUGHNET_MODEL: ${HOUGHNET_MODEL:-/models/coco-hybrid}
    HOUGHNET_REDIS_URL: ${HOUGHNET_REDIS_URL:-}
  volumes:
    - cache:/cache
    - ./runs:/runs:ro
  networks:
    default:
      aliases: [server]
  init: true
  restart: unless-stopped
  stop_grace_period: 130s # longer than a request's deadline, so that draining can finish
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  gpu:
    <<: *server
    build: { context: ., dockerfile: docker/Dockerfile, target: gpu }
    command: [serve, --device, "${HOUGHNET_DEVICE:-cuda}"]
    deploy: *gpu

  cpu:
    <<: *server
    profiles: [cpu]
    build: { context: ., dockerfile: docker/Dockerfile, target: cpu }

  train:
    profiles: [train]
    build: { context: ., dockerfile: docker/Dockerfile, target: train }
    deploy: *gpu
    shm_size: 2gb
    volumes:
      - cache:/cache
      - ./data:/workspace/data:ro
      - ./runs:/workspace/runs

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./docker/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/houghnet.json
    volumes:
      - ./docker/monitoring/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./docker/monitoring/dashboard.json:/etc/grafana/houghnet.json:ro

volumes:
  cache:
  prometheus:
