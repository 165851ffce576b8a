# docker compose up --detach, and then: docker exec hearthd hearthd key add owner --admin
services:
  hearthd:
    container_name: hearthd
    build:
      context: .
      dockerfile: Containerfile
      args:
        VOICE: "0"
        OCR: "0"
        GPU: ""
    ports:
      - "8080:8080"
      # - "8443:8443" # For HTTPS.
    environment:
      HEARTHD_PUBLIC_URL: ${HEARTHD_PUBLIC_URL:-http://localhost:8080} # Where the links of new keys lead.
      HEARTHD_TIME_ZONE: ${TZ:-}
    volumes:
      - hearthd:/data
    restart: unless-stopped
    stop_grace_period: 90s # It saves the prompt cache.
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    healthcheck: # Podman leaves the image's own out.
      test: [CMD, python3, /opt/hearthd/scripts/health.py]
      start_period: 1h
volumes:
  hearthd:
