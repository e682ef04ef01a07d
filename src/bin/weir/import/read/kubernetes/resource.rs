//! One Kubernetes resource of a kind that is read.

use serde_json::Value;

use crate::import::read::fields::is_among;

/// Kinds by their API group. Other groups use some of the same names.
const KINDS: [(&str, &str); 6] = [
    ("v1", "Service"),
    ("networking.k8s.io", "Ingress"),
    ("extensions", "Ingress"),
    ("gateway.networking.k8s.io", "HTTPRoute Gateway"),
    ("configuration.konghq.com", "KongPlugin KongClusterPlugin KongConsumer KongConsumerGroup"),
    (
        "apisix.apache.org",
        "ApisixRoute ApisixPluginConfig ApisixGlobalRule ApisixConsumer PluginConfig Consumer \
        HTTPRoutePolicy",
    ),
];

/// A kind, a namespace and a name.
pub(super) type Key<'a> = (&'a str, &'a str, &'a str);

#[derive(Clone, Copy)]
pub(super) struct Resource<'a> {
    pub(super) kind: &'a str,
    /// Empty for a kind that has none.
    pub(super) namespace: &'a str,
    name: &'a str,
    pub(super) value: &'a Value,
}

impl<'a> Resource<'a> {
    pub(super) fn of(value: &'a Value) -> Option<Self> {
        let kind = value["kind"].as_str()?;
        let group = value["apiVersion"].as_str().and_then(|version| version.split('/').next());
        KINDS.iter().find(|it| group.is_none_or(|group| group == it.0) && is_among(kind, it.1))?;
        let namespace = match kind {
            "KongClusterPlugin" => "",
            _ => value["metadata"]["namespace"].as_str().unwrap_or("default"),
        };
        let name = value["metadata"]["name"].as_str().unwrap_or("unnamed");
        Some(Self { kind, namespace, name, value })
    }

    pub(super) fn key(&self) -> Key<'a> {
        (self.kind, self.namespace, self.name)
    }

    pub(super) fn label(&self) -> String {
        match self.namespace {
            "" | "default" => self.name.into(),
            namespace => format!("{namespace}/{}", self.name),
        }
    }

    /// What a `{ kind, namespace, name }` within it refers to.
    pub(super) fn reference(&self, to: &'a Value, default_kind: &'a str) -> Key<'a> {
        let field = |name: &str, default| to[name].as_str().unwrap_or(default);
        (field("kind", default_kind), field("namespace", self.namespace), field("name", ""))
    }

    pub(super) fn annotations(&self) -> &'a Value {
        &self.value["metadata"]["annotations"]
    }

    /// The ingress class, or "" for the cluster's default.
    pub(super) fn class(&self) -> &'a str {
        let class = self.value["spec"]["ingressClassName"].as_str();
        class.or(self.annotations()["kubernetes.io/ingress.class"].as_str()).unwrap_or_default()
    }
}
