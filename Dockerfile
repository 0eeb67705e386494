# One image for the API, the workers and MLflow.
#   docker build -t dimprobe .                                  # CPU
#   docker build -t dimprobe:cuda --build-arg VARIANT=cuda .    # NVIDIA GPUs
ARG VARIANT=cpu

FROM python:3.11-slim AS cpu
ENV USUAL_TORCH_INDEX=https://download.pytorch.org/whl/cpu

FROM python:3.11-slim AS cuda
# PyPI's torch brings the CUDA libraries with it, so the host needs only its driver.
ENV USUAL_TORCH_INDEX=https://pypi.org/simple
# Triton compiles a small C launcher for each kernel.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

FROM ${VARIANT}
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
WORKDIR /src
# Chinese, Japanese and Korean for the figures. matplotlib's own font has Latin, Greek and Cyrillic.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-wqy-microhei && rm -rf /var/lib/apt/lists/*

# torch first: it is most of the image, and its layer outlasts changes to the code. The second command adds what
# that build needs, such as NVIDIA's libraries, from PyPI.
ARG TORCH_INDEX
COPY requirements.lock ./
RUN pip install --no-deps --constraint requirements.lock --index-url "${TORCH_INDEX:-$USUAL_TORCH_INDEX}" torch \
    && pip install --constraint requirements.lock torch
COPY pyproject.toml README.md LICENSE ./
COPY probing probing
COPY tasks tasks
COPY service service
RUN pip install --constraint requirements.lock .

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 dimprobe && install -d -o dimprobe -g dimprobe /data /cache
USER 10001
WORKDIR /home/dimprobe
ENV DIMPROBE_HOME=/data DIMPROBE_CACHE=/cache HF_HOME=/cache/huggingface NUMBA_CACHE_DIR=/cache/numba
EXPOSE 8000
CMD ["dimprobe", "api", "--host", "0.0.0.0"]
