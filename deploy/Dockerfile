# From the repository's root: docker build -f deploy/Dockerfile -t tokenblend .
FROM python:3.11-slim

COPY . /opt/tokenblend
RUN pip install --no-cache-dir --constraint /opt/tokenblend/constraints.txt "/opt/tokenblend[s3,gcs,azure,dask]" \
    && useradd --create-home --uid 1000 tokenblend \
    && install -d -o tokenblend /home/tokenblend/.prefect

ENV DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false
USER 1000
WORKDIR /home/tokenblend
CMD ["tokenblend", "--help"]
