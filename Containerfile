# The same image as `make image` builds, for those who have Docker, Podman or Buildah:
#
#   docker build -f Containerfile -t localhost/perfbpfd:0.2.0 .

FROM debian:bookworm-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3
WORKDIR /source
COPY README.md ./
COPY docs docs
COPY packaging packaging
COPY perfbpfd perfbpfd
COPY scripts scripts
COPY systemd systemd
RUN packaging/build-image --tree /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/perfbpfd"]
CMD ["run"]
