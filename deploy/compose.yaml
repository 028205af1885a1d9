# A Prefect server on PostgreSQL, and one worker. DATA is a folder that holds blend.yaml and that user 1000 may write.
#
#   export DATA=/srv/blends PREFECT_AUTH=admin:PASSWORD POSTGRES_PASSWORD=PASSWORD
#   docker compose -f deploy/compose.yaml up --build
name: tokenblend

x-tokenblend: &tokenblend
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true

x-client: &client
  PREFECT_API_URL: http://server:4200/api
  PREFECT_API_AUTH_STRING: ${PREFECT_AUTH:?set it to user:password}

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_DB: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose one}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      retries: 24

  server:
    <<: *tokenblend
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    restart: unless-stopped
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect@postgres:5432/prefect
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose one}
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_AUTH:?set it to user:password}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/prefect-ui
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      # On disk, so that a run keeps its deployment's slot when the server restarts.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
    volumes:
      - server:/home/tokenblend/.prefect
    ports:
      - 127.0.0.1:4200:4200
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 36

  deploy:
    <<: *tokenblend
    command: [tokenblend, deploy, /data/blend.yaml, --create-pool]
    environment: *client
    volumes:
      - ${DATA:?name the folder that holds blend.yaml}:/data:ro
    depends_on:
      server: {condition: service_healthy}

  worker:
    <<: *tokenblend
    command: [prefect, worker, start, --pool, tokenblend, --type, process, --install-policy, never]
    restart: unless-stopped
    environment:
      <<: *client
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - ${DATA:?name the folder that holds blend.yaml}:/data
    depends_on:
      deploy: {condition: service_completed_successfully}

volumes:
  database:
  server:
