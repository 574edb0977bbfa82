# From the root of the checkout: docker build -f deploy/Dockerfile -t firsthop .
FROM python:3.15-slim AS build
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
RUN python -m venv /opt/firsthop \
    && /opt/firsthop/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.15-slim
RUN useradd --uid 10001 --no-create-home firsthop && install -d -o firsthop -m 0700 /data
COPY --from=build /opt/firsthop /opt/firsthop
ENV PATH=/opt/firsthop/bin:$PATH FIRSTHOP_DATA=/data FIRSTHOP_HOME=/data/client FIRSTHOP_HOST=0.0.0.0
USER 10001
VOLUME /data
EXPOSE 8420
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8420/ready?writes=false', timeout=5)"]
ENTRYPOINT ["firsthop"]
CMD ["serve"]
