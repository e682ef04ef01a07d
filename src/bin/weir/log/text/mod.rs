//! Text logs. Every format, known or given, is a pattern in the syntax of nginx's `log_format`.

mod known;
mod pattern;
mod shape;
mod syntax;

pub(super) use known::KNOWN;
pub(super) use pattern::Pattern;
