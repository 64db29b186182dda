# Targets: gpu (the default), cpu and train. Only train holds torch.
# CUDA, cuDNN and TensorRT come from wheels, so every image has the same small base.

FROM python:3.14-slim AS base
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/requirements/constraints.txt \
    XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1
RUN useradd --uid 1000 --create-home houghnet && install --directory --owner houghnet /cache

FROM base AS serving-packages
COPY requirements /requirements
RUN python -m venv /opt/venv && pip install --requirement /requirements/serve.txt \
    --requirement /requirements/redis.txt

FROM serving-packages AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM serving-packages AS training-packages
RUN pip install --requirement /requirements/train.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl

FROM serving-packages AS cpu-packages
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl

FROM serving-packages AS gpu-packages
RUN pip install --requirement /requirements/gpu.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl

FROM cpu-packages AS int8-bundle
RUN houghnet export coco-hybrid --precision int8 --out /models/coco-hybrid

FROM cpu-packages AS fp16-bundle
RUN houghnet export coco-hybrid --precision fp16 --out /models/coco-hybrid

FROM base AS train
# torch sends some CUDA operators to Triton, which compiles C at its first call.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=training-packages /opt/venv /opt/venv
USER 1000
WORKDIR /workspace
ENTRYPOINT ["houghnet"]
CMD ["train", "--help"]

FROM base AS server
# Inside the container. What the host exposes is decided by the published port.
ENV HOUGHNET_HOST=0.0.0.0 HOUGHNET_MODEL=/models/coco-hybrid
USER 1000
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import os, urllib.request as u; u.urlopen(f\"http://127.0.0.1:{os.getenv('HOUGHNET_PORT', 8000)}/health/ready\")"]
ENTRYPOINT ["houghnet"]
CMD ["serve"]

FROM server AS cpu
ENV HOUGHNET_DEVICE=cpu
COPY --from=cpu-packages /opt/venv /opt/venv
COPY --from=int8-bundle /models /models

FROM server AS gpu
ENV HOUGHNET_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=gpu-packages /opt/venv /opt/venv
COPY --from=fp16-bundle /models /models
