//! The manual: one page for each topic. It exists only in the documentation.
//!
//! Start with [`algorithms`] and [`keys`]. The example programs are in [`files`].

// Includes build.rs's copy of each page of docs/, which is also what runs its examples as doctests.
// Name a module as its file, with `_` for `-`. A page is always shown, so that links to it work:
// its `cfg` only says which features its examples need.
macro_rules! pages {
    ($($(#[$condition:meta])* $name:ident: $file:literal,)*) => {$(
        $(#[cfg_attr(doctest, $condition)])*
        #[doc = include_str!(concat!(env!("OUT_DIR"), "/docs/", $file))]
        pub mod $name {}
    )*};
}

/// The programs in `examples/`, and the other files that the manual links to.
#[cfg(not(doctest))]
pub mod files {
    include!(concat!(env!("OUT_DIR"), "/files.rs"));
}

pages! {
    algorithms: "algorithms.md",
    keys: "keys.md",
    responses: "responses.md",
    plans_and_costs: "plans-and-costs.md",
    metering: "metering.md",
    #[cfg(feature = "redis")]
    redis: "redis.md",
    redis_format: "redis-format.md",
    overload: "overload.md",
    protection: "protection.md",
    #[cfg(feature = "policy")]
    policy: "policy.md",
    gateways: "gateways.md",
    weir: "weir.md",
    logs: "logs.md",
    import: "import.md",
    metrics: "metrics.md",
    #[cfg(feature = "axum")]
    testing: "testing.md",
    #[cfg(all(feature = "redis", feature = "axum"))]
    production: "production.md",
    #[cfg(feature = "conformance")]
    backends: "backends.md",
    glossary: "glossary.md",
    from_tower_governor: "from-tower-governor.md",
    benchmarks: "benchmarks.md",
    architecture: "architecture.md",
}
