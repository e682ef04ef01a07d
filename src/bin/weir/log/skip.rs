//! Why a line gives no request.

use std::fmt;

/// Its message never quotes the line, which may hold a credential.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Skip {
    TooLong,
    CarriageReturn,
    OutOfOrder,
    UnknownFormat,
    NotGivenFormat,
    /// The names of two formats that fit and disagree.
    Ambiguous(&'static str, &'static str),
    InvalidJson,
    NoTime,
    NoZone,
    NoClient,
    /// A well-formed line that records a scanner's noise or an idle connection.
    NoRequest,
    /// A line of Caddy's error or debug log, which may repeat a request of its access log.
    NotAccessLog,
}

impl Skip {
    /// What to do about a file that has only such lines, unless the message says so already.
    pub(super) fn fix(self) -> &'static str {
        match self {
            Self::Ambiguous(..) | Self::NoZone | Self::CarriageReturn => "",
            Self::NotGivenFormat => {
                ". Compare --log-format with that line, or end it with ` ...` if more fields follow"
            }
            Self::NoClient => {
                ". Have the server log the client's address, and give its format with --log-format"
            }
            Self::NotAccessLog => ". Turn on the access log with Caddy's `log` directive",
            _ => {
                ". Give its format with --log-format, in the syntax of nginx's log_format. For Caddy, set `format json`"
            }
        }
    }
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooLong => "it is longer than 64 KiB",
            Self::CarriageReturn => "it has a carriage return inside it: end lines with LF or CRLF",
            Self::OutOfOrder => "it is too far out of order: give each log as its own argument",
            Self::UnknownFormat => "it is not in Common Log Format or any other known format",
            Self::NotGivenFormat => "it does not fit --log-format",
            Self::Ambiguous(a, b) => {
                return write!(
                    f,
                    "it fits both {a} and {b}, which read it differently: give --log-format {a}, \
                     --log-format {b}, or the server's own format"
                );
            }
            Self::InvalidJson => "it is not valid JSON",
            Self::NoTime => "it has no time with a zone, from 1970 on",
            Self::NoZone => "its time has no zone: give --log-zone, such as UTC or Europe/Paris",
            Self::NoClient => "it names no client",
            Self::NoRequest => "it has no HTTP request",
            Self::NotAccessLog => "it is from one of Caddy's other logs, not its access log",
        })
    }
}
