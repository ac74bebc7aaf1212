//! What real shippers send, and what they retry or drop, under their default settings. Where a
//! shipper's own manual advises unlimited retries, there is a row for that too.

use std::time::Duration;

use crate::told::Item;

pub const FOREVER: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Model {
    pub name: &'static str,
    pub user_agent: &'static str,
    pub op: &'static str,
    pub has_own_ids: bool,
    pub sends: Sends,
    pub timeout: Option<Duration>,
    /// How often it sends again before it gives a batch up, and its pause before each time.
    pub retries: u32,
    pub pause: Duration,
    /// Whether it sends again after this status for the whole request.
    pub retries_status: fn(u16) -> bool,
    pub retries_timeout: bool,
    pub retries_closed: bool,
    pub on_items: fn(&[Item]) -> Reaction,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sends {
    OneBulk,
    /// One after the other. If one fails whole, all are sent again.
    BulkPerIndex,
    /// With a parameter that the proxy does not know, so that it goes as it came.
    UnusualBulk,
    /// A batch is one call of `POST /{index}/_doc`.
    SingleDocument,
}

/// What a shipper does about a 200.
pub enum Reaction {
    /// Sends the actions at these positions again, and is done with the rest.
    Resend(Vec<usize>),
    ResendAll,
}

fn resend_if(items: &[Item], is_retried: impl Fn(u16) -> bool) -> Reaction {
    let failed = |position: &usize| items[*position].error.is_some();
    let positions = (0..items.len()).filter(failed);
    Reaction::Resend(positions.filter(|position| is_retried(items[*position].status)).collect())
}

fn drop_failures(_: &[Item]) -> Reaction {
    Reaction::Resend(Vec::new())
}

fn fluent_bit_es(items: &[Item]) -> Reaction {
    match items.iter().any(|item| matches!(item.status, 200 | 201)) {
        true => drop_failures(items),
        false => Reaction::ResendAll,
    }
}

fn fluent_bit_opensearch(items: &[Item]) -> Reaction {
    match items.iter().any(|item| item.error.is_some() && item.status != 409) {
        true => Reaction::ResendAll,
        false => drop_failures(items),
    }
}

fn fluentd(items: &[Item]) -> Reaction {
    let is_queue_full = |it: &Item| it.error.as_deref() == Some("es_rejected_execution_exception");
    match items.iter().any(is_queue_full) {
        true => Reaction::ResendAll,
        false => resend_if(items, |status| status != 400),
    }
}

const fn seconds(count: u64) -> Option<Duration> {
    Some(Duration::from_secs(count))
}

const LOGSTASH: Model = Model {
    name: "Logstash",
    user_agent: "Logstash/9.0.0",
    op: "index",
    has_own_ids: false,
    sends: Sends::OneBulk,
    timeout: seconds(60),
    retries: FOREVER,
    pause: Duration::from_secs(2),
    retries_status: |_| true,
    retries_timeout: true,
    retries_closed: true,
    on_items: |items| resend_if(items, |status| !matches!(status, 400 | 404 | 409)),
};

const FLUENT_BIT: Model = Model {
    name: "Fluent Bit es",
    user_agent: "Fluent-Bit",
    op: "create",
    timeout: None,
    retries: 1,
    pause: Duration::from_secs(8),
    on_items: fluent_bit_es,
    ..LOGSTASH
};

const FLUENTD: Model = Model {
    name: "Fluentd",
    user_agent: "elastic-transport-ruby/8.3.0",
    sends: Sends::BulkPerIndex,
    timeout: seconds(5),
    on_items: fluentd,
    ..LOGSTASH
};

const ELASTICSEARCH_PY: Model = Model {
    name: "elasticsearch-py",
    user_agent: "elasticsearch-py/9.0.0",
    timeout: seconds(10),
    retries: 3,
    pause: Duration::from_millis(1),
    retries_status: |status| matches!(status, 429 | 502..=504),
    retries_timeout: false,
    on_items: drop_failures,
    ..LOGSTASH
};

const OPENSEARCH_PY: Model = Model {
    name: "opensearch-py",
    user_agent: "opensearch-py/3.0.0",
    retries_status: |status| matches!(status, 502..=504),
    ..ELASTICSEARCH_PY
};

/// By default it sends nothing again, and so survives no fault. This is `BulkIngester` with a
/// `BackoffPolicy` that outlasts the hold.
const ELASTICSEARCH_JAVA: Model = Model {
    name: "elasticsearch-java on the legacy transport, retrying items",
    user_agent: "elastic-java/8.19.25",
    timeout: seconds(30),
    retries: 8,
    pause: Duration::from_secs(15),
    retries_status: |_| false,
    retries_timeout: false,
    retries_closed: false,
    on_items: |items| resend_if(items, |status| status == 429),
    ..LOGSTASH
};

pub const MODELS: [Model; 22] = [
    LOGSTASH,
    // It cuts a batch at 20 MiB, and treats the parts as Fluentd does its indices.
    Model { name: "Logstash with a large batch", sends: Sends::BulkPerIndex, ..LOGSTASH },
    Model {
        name: "Filebeat",
        user_agent: "Elastic-filebeat/9.0.0",
        op: "create",
        timeout: seconds(90),
        on_items: |items| resend_if(items, |status| matches!(status, 429 | 500..)),
        ..LOGSTASH
    },
    Model {
        name: "Vector",
        user_agent: "Vector/0.45.0",
        retries_status: |status| matches!(status, 429 | 500 | 502..),
        on_items: drop_failures,
        ..LOGSTASH
    },
    FLUENT_BIT,
    Model { name: "Fluent Bit es with Generate_ID", has_own_ids: true, ..FLUENT_BIT },
    // A chunk whose items are all 409 would be retried for ever.
    Model { name: "Fluent Bit es, retrying", has_own_ids: true, retries: 200, ..FLUENT_BIT },
    Model { name: "Fluent Bit opensearch", on_items: fluent_bit_opensearch, ..FLUENT_BIT },
    FLUENTD,
    Model {
        name: "Fluentd to a data stream",
        op: "create",
        sends: Sends::OneBulk,
        on_items: drop_failures,
        ..FLUENTD
    },
    Model {
        name: "rsyslog, resuming",
        user_agent: "rsyslog",
        timeout: None,
        retries_status: |_| false,
        on_items: drop_failures,
        ..LOGSTASH
    },
    Model {
        name: "syslog-ng",
        user_agent: "syslog-ng 3.38",
        timeout: seconds(10),
        retries_status: |status| matches!(status, 429 | 500..),
        on_items: drop_failures,
        ..LOGSTASH
    },
    Model {
        name: "OpenTelemetry Collector",
        user_agent: "OpenTelemetry Collector/0.120.0",
        op: "create",
        timeout: seconds(90),
        retries: 2,
        pause: Duration::from_millis(100),
        retries_status: |status| status == 429,
        on_items: |items| resend_if(items, |status| status == 429),
        ..LOGSTASH
    },
    ELASTICSEARCH_PY,
    OPENSEARCH_PY,
    Model { name: "opensearch-py, untouched", sends: Sends::UnusualBulk, ..OPENSEARCH_PY },
    Model { name: "opensearch-py, creating", op: "create", has_own_ids: true, ..OPENSEARCH_PY },
    Model { name: "a crawler on opensearch-py", sends: Sends::SingleDocument, ..OPENSEARCH_PY },
    Model {
        name: "elasticsearch-js",
        user_agent: "elasticsearch-js/9.0.0",
        timeout: None,
        on_items: |items| resend_if(items, |status| status == 429),
        ..OPENSEARCH_PY
    },
    Model {
        name: "go-elasticsearch",
        user_agent: "go-elasticsearch/9.6.0",
        timeout: None,
        ..OPENSEARCH_PY
    },
    ELASTICSEARCH_JAVA,
    Model {
        name: "elasticsearch-java on Rest5, retrying requests",
        user_agent: "elastic-java/9.5.3",
        timeout: None,
        retries_status: |status| matches!(status, 429 | 500 | 502..=504),
        retries_closed: true,
        on_items: drop_failures,
        ..ELASTICSEARCH_JAVA
    },
];
