//! Which forward proxy, if any, leads to a node: `upstream_proxy`, or else the usual variables.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use http::Uri;
use http::uri::Scheme;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use super::error::ConfigError;
use super::values::{Hidden, SecretUrl};

/// Each counts in lower case too, and that form wins, as in curl.
pub(super) const VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"];

#[derive(Clone, Debug)]
pub struct ForwardProxies {
    matcher: Arc<Matcher>,
    /// A variable is rarely meant for loopback, which a proxy elsewhere would take for its own.
    spares_loopback: bool,
    /// A sentence for each variable that is set and cannot be used.
    pub warnings: Vec<String>,
}

impl ForwardProxies {
    pub(super) fn new(
        setting: Option<&SecretUrl>,
        variables: &BTreeMap<String, Hidden>,
    ) -> Result<Self, ConfigError> {
        let url = match setting.map(|url| url.0.0.trim()) {
            None => return Ok(Self::from_variables(variables)),
            Some("none") => "",
            Some(url) if is_usable(url) => url,
            Some(_) => {
                let cause = "expected `none`, or a URL such as http://proxy:3128 or \
                    http://user:password@proxy:3128, with any special character of the password \
                    percent-encoded";
                return Err(ConfigError::Value { name: "upstream_proxy", cause: cause.into() });
            }
        };
        let matcher = Matcher::builder().all(url).build_lossy().into();
        Ok(Self { matcher, spares_loopback: false, warnings: Vec::new() })
    }

    /// A variable may be meant for other programs, so a bad one does not stop start-up.
    fn from_variables(variables: &BTreeMap<String, Hidden>) -> Self {
        let mut warnings = Vec::new();
        let [http, https, all, no] = VARIABLES.map(|name| {
            let value = variables.get(&name.to_lowercase()).or(variables.get(name));
            match value.map(|value| value.0.trim()) {
                Some(value) if name == "NO_PROXY" || is_usable(value) => value,
                Some(_) => {
                    warnings.push(format!("{name} is ignored: it names no http:// proxy"));
                    ""
                }
                None => "",
            }
        });
        let matcher = Matcher::builder().http(http).https(https).all(all).no(no).build_lossy();
        Self { matcher: matcher.into(), spares_loopback: true, warnings }
    }

    /// The proxy for calls to `node`. Its `uri` holds no credentials.
    pub fn to(&self, node: &Uri) -> Option<Intercept> {
        let proxy = self.matcher.intercept(node)?;
        (!(self.spares_loopback && is_local(node.host()?))).then_some(proxy)
    }
}

fn is_local(host: &str) -> bool {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host.rsplit('.').next().is_some_and(|it| it.eq_ignore_ascii_case("localhost")),
    }
}

/// With a bare `@`, `/` or `#` in a password, a part of the password would be taken for the host.
fn is_usable(url: &str) -> bool {
    url.parse::<Uri>().is_ok_and(|uri| {
        let authority = uri.authority().map_or("", |it| it.as_str());
        let address = authority.split_once('@').map_or(authority, |(_, address)| address);
        uri.scheme().is_none_or(|scheme| *scheme == Scheme::HTTP)
            && uri.host().is_some_and(|host| !host.is_empty())
            && url.matches('@').count() == usize::from(authority.contains('@'))
            && (uri.port().is_some() || uri.host() == Some(address))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxies(setting: Option<&str>, variables: &[(&str, &str)]) -> Option<ForwardProxies> {
        let variables = variables.iter().map(|it| (it.0.into(), Hidden(it.1.into()))).collect();
        ForwardProxies::new(setting.map(|it| it.to_owned().into()).as_ref(), &variables).ok()
    }

    fn via(proxies: &ForwardProxies, node: &str) -> String {
        let proxy = proxies.to(&node.parse().unwrap());
        proxy.map_or("direct".into(), |it| it.uri().host().unwrap().into())
    }

    #[test]
    fn the_variables_go_by_scheme_and_spare_loopback_and_no_proxy() {
        let variables = [
            ("HTTPS_PROXY", "http://upper:1"),
            ("https_proxy", "lower:1"),
            ("ALL_PROXY", "http://user:secret@all:1"),
            ("no_proxy", "10.0.0.0/8, .inside.example"),
        ];
        let proxies = proxies(None, &variables).unwrap();
        for (node, expected) in [
            ("https://es.example", "lower"),
            ("http://es.example:9200", "all"),
            ("https://11.0.0.1", "lower"),
            ("https://10.0.0.1", "direct"),
            ("http://es.inside.example", "direct"),
            ("http://127.0.0.2:9200", "direct"),
            ("http://[::1]:9200", "direct"),
            ("http://0.0.0.0:9200", "direct"),
            ("https://LocalHost", "direct"),
        ] {
            assert_eq!(via(&proxies, node), expected, "{node}");
        }
    }

    #[test]
    fn the_setting_replaces_all_variables() {
        let variables = [("ALL_PROXY", "http://all:1"), ("NO_PROXY", "127.0.0.1")];
        let set = |setting| proxies(Some(setting), &variables).unwrap();
        assert_eq!(via(&set("http://set:1"), "http://127.0.0.1"), "set");
        assert_eq!(via(&set("none"), "http://es.example"), "direct");
    }

    #[test]
    fn a_bad_url_is_an_error_in_the_setting_and_a_warning_in_a_variable() {
        for url in [
            "socks5://p:1",
            "https://p:1",
            "http://p:port",
            "http://u:a@b@p:1",
            "http://u:1/a@p:1",
            "http://u:1#a@p:1",
            "/path",
        ] {
            assert!(proxies(Some(url), &[]).is_none(), "{url}");
            let ignored = proxies(None, &[("ALL_PROXY", url)]).unwrap();
            assert_eq!((&*via(&ignored, "http://es"), ignored.warnings.len()), ("direct", 1));
        }
    }
}
