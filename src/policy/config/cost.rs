//! The value of `cost` and `estimate`.

use super::values::{from_text, parse_integer};
use crate::util::error::{ConfigError, require};

#[derive(Clone)]
pub(crate) enum Cost {
    Fixed(u32),
    /// The name of a function that the application registers.
    Registered(String),
}

from_text!(Cost: "a number, or the name of a registered cost");

impl Cost {
    pub(crate) fn parse(text: &str) -> Result<Self, ConfigError> {
        if let Some(number) = parse_integer(text) {
            return Ok(Self::Fixed(number));
        }
        require!(
            Self::is_name(text),
            "{text:?} is not a cost: write a whole number up to 4294967295, or a registered name such as tokens"
        );
        Ok(Self::Registered(text.into()))
    }

    pub(crate) fn is_name(text: &str) -> bool {
        text.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
    }
}
