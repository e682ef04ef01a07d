//! Logged times, as microseconds since the Unix epoch.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

#[derive(Clone, Copy)]
pub(super) struct Time {
    pub(super) micros: u64,
    /// The text has no zone and none was given, so it was read as UTC.
    pub(super) lacks_zone: bool,
}

pub(super) struct Times {
    /// For times that have no zone of their own.
    zone: Option<TimeZone>,
    /// The latest distinct times. Most lines of a busy log have one of them.
    latest: [(String, Option<Time>); 4],
}

impl Times {
    pub(super) fn new(zone: Option<TimeZone>) -> Self {
        Self { zone, latest: Default::default() }
    }

    pub(super) fn read(&mut self, text: &str) -> Option<Time> {
        if let Some((_, time)) = self.latest.iter().find(|known| known.0 == text) {
            return *time;
        }
        let time = self.parse(text);
        self.latest.rotate_right(1);
        self.latest[0].0.replace_range(.., text);
        self.latest[0].1 = time;
        time
    }

    fn parse(&self, text: &str) -> Option<Time> {
        let (stamp, lacks_zone) = match absolute(text) {
            Some(stamp) => (stamp, false),
            None => {
                let zone = self.zone.clone().unwrap_or(TimeZone::UTC);
                (zone.to_timestamp(local(text)?).ok()?, self.zone.is_none())
            }
        };
        Some(Time { micros: stamp.as_microsecond().try_into().ok()?, lacks_zone })
    }
}

/// Common Log Format's, RFC 3339, or a number since the epoch.
fn absolute(text: &str) -> Option<Timestamp> {
    match text.parse::<f64>() {
        Ok(mut seconds) if seconds.is_finite() => {
            // Caddy can count in milliseconds or nanoseconds.
            while seconds > 1e11 {
                seconds /= 1e3;
            }
            Timestamp::from_microsecond((seconds * 1e6).round() as i64).ok()
        }
        _ if !text.contains('/') => text.parse().ok(),
        _ if !text.contains(['+', '-']) => None,
        _ => Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", text).ok(),
    }
}

fn local(text: &str) -> Option<DateTime> {
    if text.contains('/') {
        DateTime::strptime("%d/%b/%Y:%H:%M:%S%.f", text).ok()
    } else {
        // A date alone would parse as midnight.
        text.parse().ok().filter(|_| text.contains(':'))
    }
}
