# shellcheck shell=bash disable=SC2154
# OpenSearch with its security plugin: TLS and passwords. Sourced by `node`, whose variables it reads.

# shellcheck source=/dev/null
source "$servers/opensearch.sh"

# shellcheck disable=SC2034
scheme=https
# A copy, so that the plain server of the same version stays without the plugin.
distribution=$installs/secured-opensearch-$version
plugin=plugins/opensearch-security

install_server() {
    install_opensearch
    [[ ! -d $distribution ]] || return 0
    local draft=$distribution.draft
    rm -rf "$draft"
    cp -RL "$prefix/libexec/opensearch" "$draft"
    unpack_from_maven "org.opensearch.plugin:opensearch-security:$version.0:zip" "$draft/$plugin"
    mv "$draft/$plugin/config" "$draft/config/opensearch-security"
    local hash
    hash=$(OPENSEARCH_JAVA_HOME=$java_home bash "$draft/$plugin/tools/hash.sh" -p "$password" | tail -n 1)
    # In place of the demonstration's users. The plugin maps the backend role to `all_access`.
    cat >"$draft/config/opensearch-security/internal_users.yml" <<YAML
_meta: {type: internalusers, config_version: 2}
$user: {hash: "$hash", backend_roles: [admin]}
YAML
    chmod -R a+rX "$draft"
    mv "$draft" "$distribution"
}

configure_server() {
    common_settings >"$state/config/opensearch.yml"
    cat >>"$state/config/opensearch.yml" <<YAML
plugins.security:
  allow_default_init_securityindex: true
  restapi.roles_enabled: [all_access]
  nodes_dn: [CN=node]
  ssl.http:
    enabled: true
    pemcert_filepath: node.pem
    pemkey_filepath: node.key
    pemtrustedcas_filepath: ca.pem
  ssl.transport:
    pemcert_filepath: node.pem
    pemkey_filepath: node.key
    pemtrustedcas_filepath: ca.pem
YAML
}
