# A Prefect server on PostgreSQL, and one worker. DATA is a folder that holds blend.yaml and that user 1000 may write.
#
#   (umask 077; printf 'PREFECT_AUTH=admin:%s\nPOSTGRES_PASSWORD=%s\n' $(openssl rand -hex 16) $(openssl rand -hex 16) >~/tokenblend.env)
#   DATA=/srv/blends docker compose --env-file ~/tokenblend.env -f deploy/compose.yaml up --build
name: tokenblend

x-tokenblend: &tokenblend
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true

x-client: &client
  PREFECT_API_URL: http://server:4200/api
  PREFECT_API_AUTH_STRING: ${PREFECT_AUTH:?set it to user:password}

# Each is passed on only if it is set. A file, such as Google's key, must lie in DATA and be named as /data/NAME.
x-storage: &storage
  TOKENBLEND_STORE:
  HF_TOKEN:
  HF_ENDPOINT:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:
  GOOGLE_APPLICATION_CREDENTIALS:
  AZURE_STORAGE_CONNECTION_STRING:
  AZURE_STORAGE_ACCOUNT_NAME:
  AZURE_STORAGE_ACCOUNT_KEY:
  AZURE_STORAGE_SAS_TOKEN:
  AZURE_STORAGE_TENANT_ID:
  AZURE_STORAGE_CLIENT_ID:
  AZURE_STORAGE_CLIENT_SECRET:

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
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: "" # by default, any page in a browser may call it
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
    environment:
      <<: [*client, *storage] # the blend may extend a file on object storage
    volumes:
      - ${DATA:?name the folder that holds blend.yaml}:/data:ro
    depends_on:
      server: {condition: service_healthy}

  worker:
    <<: *tokenblend
    command: [prefect, worker, start, --pool, tokenblend, --type, process, --install-policy, never]
    restart: unless-stopped
    environment:
      <<: [*client, *storage]
    volumes:
      - ${DATA:?name the folder that holds blend.yaml}:/data
    depends_on:
      deploy: {condition: service_completed_successfully}

volumes:
  database:
  server:
