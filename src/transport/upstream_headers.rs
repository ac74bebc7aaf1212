//! The cluster's product header and its spelling of header names, for replies that the proxy builds.

use std::sync::OnceLock;

use http::response::Parts;
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Response};
use hyper::ext::ReasonPhrase;
use hyper_util::client::legacy::connect::HttpInfo;

const PRODUCT: HeaderName = HeaderName::from_static("x-elastic-product");

/// Each part is from the first reply that shows it.
#[derive(Default)]
pub struct UpstreamHeaders {
    product: OnceLock<HeaderValue>,
    /// hyper keeps the case of header names in an extension whose type is private.
    spelling: OnceLock<Extensions>,
}

impl UpstreamHeaders {
    pub(super) fn learn(&self, head: &Parts) {
        if let Some(product) = head.headers.get(PRODUCT) {
            self.product.get_or_init(|| product.clone());
        }
        if head.status.is_success() {
            self.spelling.get_or_init(|| {
                let mut extensions = head.extensions.clone();
                extensions.remove::<ReasonPhrase>();
                extensions.remove::<HttpInfo>();
                extensions
            });
        }
    }

    /// For a success that may come before the cluster has ever answered. Elastic's clients would
    /// discard it without the header, and no other client minds that.
    pub fn assume_product(&self, headers: &mut HeaderMap) {
        if self.spelling.get().is_none() {
            headers.entry(PRODUCT).or_insert(HeaderValue::from_static("Elasticsearch"));
        }
    }

    /// Official clients discard a 200 without the product header, and some mind its case.
    pub fn apply<B>(&self, response: &mut Response<B>) {
        // Elasticsearch does not name itself to a client that it turns away.
        let is_turned_away = matches!(response.status().as_u16(), 401 | 403);
        if let Some(product) = self.product.get().filter(|_| !is_turned_away) {
            response.headers_mut().entry(PRODUCT).or_insert_with(|| product.clone());
        }
        if let Some(spelling) = self.spelling.get() {
            *response.extensions_mut() = spelling.clone();
        }
    }
}
