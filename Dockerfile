# The gateway as an image. docs/deploying.md says how to run it.
FROM rust:1.100-slim-trixie AS build
WORKDIR /build
COPY . .
RUN cargo build --locked --release --bin understudy

FROM debian:trixie-slim
# Debian drops superseded versions, so a pin would break the build and keep out new certificates.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d /etc/understudy \
    && install -d -o 10001 -g 10001 /var/lib/understudy
COPY --from=build /build/target/release/understudy /usr/local/bin/understudy
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/understudy/

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# Every command finds understudy.toml here without --config.
WORKDIR /etc/understudy
VOLUME /var/lib/understudy
EXPOSE 4000
# No shell stands between SIGTERM and the process.
ENTRYPOINT ["understudy"]
CMD ["serve"]
