//! The service and region that the proxy signs its calls for.

use super::error::ConfigError;
use super::layer::{Layer, REGION_VARIABLES};
use super::node_url::NodeUrl;
use super::values::AwsService;

const DOMAINS: [&str; 3] = [".amazonaws.com", ".amazonaws.com.cn", ".on.aws"];

#[derive(Clone, Debug)]
pub struct SigningScope {
    pub service: AwsService,
    pub region: String,
}

impl SigningScope {
    /// The endpoint's name comes before the variables, which tell where the proxy runs.
    pub(super) fn from_layer(
        layer: &Layer,
        nodes: &[NodeUrl],
    ) -> Result<Option<Self>, ConfigError> {
        let invalid = |name, cause: &str| ConfigError::Value { name, cause: cause.into() };
        let Some(service) = layer.aws_service.map(|service| service.0) else {
            return match layer.aws_region {
                Some(_) => Err(invalid("aws_region", "it needs `aws_service` too")),
                None => Ok(None),
            };
        };
        if !cfg!(feature = "amazon") {
            return Err(invalid("aws_service", "this build lacks the cargo feature `amazon`"));
        }
        let sent = layer.upstream_host.iter().map(|host| host.0.host());
        let mut hosts = sent.chain(nodes.iter().map(NodeUrl::host));
        let variable = |name: &&str| layer.variables.get(*name)?.0.parse().ok();
        let region = (layer.aws_region.clone())
            .or_else(|| hosts.find_map(|host| region_in(&host.to_lowercase())?.parse().ok()))
            .or_else(|| REGION_VARIABLES.iter().find_map(variable));
        let cause = "it is needed, since neither the cluster's name nor AWS_REGION has a region";
        Ok(Some(Self { service, region: region.ok_or(invalid("aws_region", cause))?.0 }))
    }
}

/// Amazon's endpoints end in a region and a service, in either order, and one of its domains.
fn region_in(host: &str) -> Option<&str> {
    let name = DOMAINS.iter().find_map(|domain| host.strip_suffix(domain))?;
    let is_region = |it: &&str| it.contains('-') && it.ends_with(|it: char| it.is_ascii_digit());
    name.rsplit('.').take(2).find(is_region)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_region_is_read_from_amazons_names_only() {
        for (host, region) in [
            ("search-logs-1.eu-west-1.es.amazonaws.com", Some("eu-west-1")),
            ("abc123.us-gov-east-1.aoss.amazonaws.com", Some("us-gov-east-1")),
            ("vpc-logs-1.cn-north-1.es.amazonaws.com.cn", Some("cn-north-1")),
            ("search-logs-1.aos.ap-south-2.on.aws", Some("ap-south-2")),
            ("logs.eu-west-1.es.example.com", None),
        ] {
            assert_eq!(region_in(host), region, "{host}");
        }
    }
}
