# From the repository's root: docker build --file deploy/Dockerfile --tag feedloom .
FROM python:3.11-slim-bookworm AS build
# PyPI's PyTorch for Linux brings several GB of CUDA. Give https://pypi.org/simple to train on a GPU.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/feedloom/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
WORKDIR /source
COPY constraints.txt .
RUN python -m venv /opt/feedloom && pip install --index-url "$TORCH_INDEX" --no-deps torch
COPY . .
RUN pip install '.[postgres,kafka,text]'

FROM python:3.11-slim-bookworm
# LightGBM needs libgomp. redis-server is the private Redis of a container that has no redis_url.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /data feedloom
COPY --from=build /opt/feedloom /opt/feedloom
ENV PATH=/opt/feedloom/bin:$PATH FEEDLOOM_HOME=/data
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["feedloom"]
CMD ["serve", "--host", "0.0.0.0"]
