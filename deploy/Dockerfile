# From the repository's root: docker build --file deploy/Dockerfile --tag kvhome:0.1.0 .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/kvhome \
 && /opt/kvhome/bin/pip install --no-cache-dir --constraint constraints.txt '.[kubernetes,picker,worker]' \
 && /opt/kvhome/bin/pip uninstall --yes pip

FROM ${BASE}
COPY --from=build /opt/kvhome /opt/kvhome
ENV PATH=/opt/kvhome/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 8080 9090 50051
ENTRYPOINT ["kvhome"]
CMD ["--help"]
