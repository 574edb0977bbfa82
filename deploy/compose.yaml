# An index on PostgreSQL, behind Caddy, which gets a certificate for DOMAIN by itself.
#   DOMAIN=index.example POSTGRES_PASSWORD=… docker compose -f deploy/compose.yaml up -d
name: firsthop

services:
  proxy:
    image: caddy:2
    restart: unless-stopped
    environment:
      DOMAIN: ${DOMAIN:?set DOMAIN to the public host name}
      UPSTREAM: index:8420
    ports: ["80:80", "443:443"]
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data
    networks:
      front:
        ipv4_address: 172.28.42.2
    depends_on: [index]

  index:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    restart: unless-stopped
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 20s
    environment:
      FIRSTHOP_PUBLIC_URL: https://${DOMAIN}
      FIRSTHOP_DATABASE: postgresql://firsthop@database/firsthop
      PGPASSWORD: ${POSTGRES_PASSWORD}
      FIRSTHOP_TRUSTED_PROXY: 172.28.42.2
      FIRSTHOP_WORKERS: ${WORKERS:-2}
    # Holds index.key, without which the signing keys in the database cannot be decrypted.
    volumes: ["index:/data"]
    networks: [front, back]
    depends_on:
      database:
        condition: service_healthy

  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: firsthop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [back]
    healthcheck:
      # Check over TCP: while the image initializes a cluster, it listens only on its Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, firsthop]
      interval: 2s
      retries: 30

networks:
  front:
    # Without this, Docker forwards all IPv6 clients from the gateway's address, so they share one rate limit.
    # The index listens on IPv4 only, so FIRSTHOP_TRUSTED_PROXY needs no IPv6 address.
    enable_ipv6: true
    ipam:
      config:
        - subnet: 172.28.42.0/24
          ip_range: 172.28.42.128/25
        - subnet: fd6b:1c3e:8420::/64
  back:
    internal: true

volumes:
  certificates:
  index:
  database:
