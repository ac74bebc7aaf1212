# shellcheck shell=bash disable=SC2154
# Elastic's integration-test distribution, with TLS and passwords. It has the core and security,
# but no ingest processors, scripting, reindex or data stream APIs. Sourced by `node`, whose
# variables it reads.

# shellcheck disable=SC2034
scheme=https
java_home=$installs/openjdk-21/lib/jvm
distribution=$installs/elasticsearch-$version
plugin=$distribution/plugins/security-index-analysis
plugin_source=$servers/SecurityIndexAnalysis.java

install_server() {
    [[ -x $java_home/bin/java ]] || install_from_conda "$installs/openjdk-21" openjdk=21
    [[ -d $distribution ]] || install_distribution
    [[ $plugin/plugin.jar -nt $plugin_source ]] || build_plugin
}

install_distribution() {
    local draft=$distribution.draft
    rm -rf "$draft"
    unpack_from_maven "org.elasticsearch.distribution.integ-test-zip:elasticsearch:$version:zip" "$draft"
    local home=$draft/elasticsearch-$version
    mkdir -p "$home"/{plugins,logs}
    ES_JAVA_HOME=$java_home "$home/bin/elasticsearch-users" useradd "$user" -p "$password" -r superuser
    chmod -R a+rX "$home"
    mv "$home" "$distribution"
    rmdir "$draft"
}

build_plugin() {
    mkdir -p "$plugin"
    cat >"$plugin/plugin-descriptor.properties" <<PROPERTIES
name=security-index-analysis
description=Lets the security index be created
classname=bulkweir.test.SecurityIndexAnalysis
version=1
java.version=21
elasticsearch.version=$version
PROPERTIES
    "$java_home/bin/javac" -proc:none -cp "$distribution/lib/*" -d "$plugin/classes" "$plugin_source"
    "$java_home/bin/jar" --create --file "$plugin/plugin.jar" -C "$plugin/classes" .
    rm -r "$plugin/classes"
    chmod -R a+rX "$plugin"
}

# The launcher always attaches the APM agent, which by default asks cloud metadata services where
# it runs. The `telemetry` settings and the variable below each turn that off.
configure_server() {
    common_settings >"$state/config/elasticsearch.yml"
    cat >>"$state/config/elasticsearch.yml" <<YAML
telemetry.agent.cloud_provider: NONE
telemetry.agent.disable_send: true
xpack.security:
  enabled: true
  autoconfiguration.enabled: false
  http.ssl: {enabled: true, certificate: node.pem, key: node.key}
YAML
}

# Becomes the launcher. The server's JVM is its child, and records its own id.
launch_server() {
    ELASTIC_APM_ENABLED=false \
        ES_JAVA_HOME=$java_home \
        ES_JAVA_OPTS="-Xms512m -Xmx512m ${REAL_JAVA_OPTIONS:-}" \
        ES_PATH_CONF=$state/config \
        ES_TMPDIR=$state/tmp \
        exec_unprivileged "$distribution/bin/elasticsearch" --pidfile "$state/pid" "$@"
}
