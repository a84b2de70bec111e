# One image for every role, so that both ends of a weight transfer have the same torch and NCCL.
ARG BASE_IMAGE=vllm/vllm-openai:v0.35.0
FROM ${BASE_IMAGE}

# uv and not pip: vLLM's image pins a newer NCCL than torch asks for, through $UV_OVERRIDE.
RUN command -v uv || python3 -m pip install --no-cache-dir uv

# The sandbox of the `code` reward. Its container needs deploy/seccomp.json.
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*

# For a base image that has no torch.
ARG TORCH_INDEX=
RUN [ -z "$TORCH_INDEX" ] || uv pip install --system --no-cache --index-url "$TORCH_INDEX" torch==2.13.0

WORKDIR /opt/rollstream
COPY pyproject.toml ./
RUN uv pip install --system --no-cache --compile-bytecode 'setuptools>=77' \
    -r pyproject.toml --extra hybrids --extra images --extra tinker

# Only these steps follow a change to the source. They download nothing, and compile only it.
COPY . .
RUN uv pip install --system --no-cache --no-deps --no-build-isolation . && chmod -R a+rX . && \
    python3 -Pc 'import compileall, rollstream; compileall.compile_dir(*rollstream.__path__, quiet=1)'

# Models and compiled kernels are cached under HOME. Libraries read USER where the user id has no
# entry in /etc/passwd.
ENV HOME=/cache USER=rollstream
WORKDIR /project
ENTRYPOINT ["sh", "/opt/rollstream/deploy/entrypoint.sh"]
CMD ["rollstream", "--help"]
