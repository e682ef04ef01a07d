use std::fmt;

/// A setting that cannot work. The message names the value and the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError(String);

impl ConfigError {
    /// An error with this message, for backends written outside this crate.
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}

/// Returns a [`ConfigError`] with the formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let is_valid: bool = $condition;
        if !is_valid {
            return Err($crate::util::error::ConfigError::new(format!($($message)+)));
        }
    };
}
pub(crate) use require;
