/// What a limiter does while its store fails.
///
/// Needs feature `redis`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "policy", derive(serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum OnFailure {
    /// Keeps limiting in this process, with its share of the quota.
    #[default]
    Local,
    /// Admits everything, and sends no rate-limit headers.
    Allow,
    /// Answers 503.
    Refuse,
}
