# From the top of the repository:
#   docker build -f config/Dockerfile -t bulkweir:0.1.0 .

FROM rust:1.100-bookworm AS build
WORKDIR /build
COPY . .
RUN cargo build --release --locked --package bulkweir

FROM debian:bookworm-slim
# The roots for a cluster with a public certificate.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /build/target/release/bulkweir /usr/local/bin/
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
# Nothing outside a container reaches its loopback. Variables win over a settings file, so change
# these two by variable or flag.
ENV BULKWEIR_LISTEN=0.0.0.0:9201
ENV BULKWEIR_ADMIN=0.0.0.0:9202
EXPOSE 9201 9202
ENTRYPOINT ["bulkweir"]
CMD ["serve"]
