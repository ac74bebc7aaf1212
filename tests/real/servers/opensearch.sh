# shellcheck shell=bash disable=SC2154
# conda-forge's OpenSearch, with plain HTTP and no password. Sourced by `node`, whose variables it reads.

# shellcheck disable=SC2034
scheme=http
heap=${OPENSEARCH_HEAP:-512m}
prefix=$installs/opensearch-$version
java_home=$prefix/lib/jvm
distribution=$prefix/libexec/opensearch

install_opensearch() {
    local home=$prefix/libexec/opensearch
    [[ -x $home/bin/opensearch ]] || install_from_conda "$prefix" "opensearch=$version" openjdk=21
    # The package leaves out empty folders that the server insists on.
    mkdir -p "$home"/{plugins,extensions}
}

install_server() {
    install_opensearch
}

configure_server() {
    common_settings >"$state/config/opensearch.yml"
}

# Becomes the server's JVM.
launch_server() {
    OPENSEARCH_JAVA_HOME=$java_home \
        OPENSEARCH_JAVA_OPTS="-Xms$heap -Xmx$heap ${REAL_JAVA_OPTIONS:-}" \
        OPENSEARCH_PATH_CONF=$state/config \
        OPENSEARCH_TMPDIR=$state/tmp \
        exec_unprivileged "$distribution/bin/opensearch" "$@"
}
