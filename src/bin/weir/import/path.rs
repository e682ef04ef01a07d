//! A route's path, and how two of them overlap.

/// The most that a policy's pattern may have.
const MAX_SEGMENTS: usize = 64;

#[derive(Clone, PartialEq)]
pub(super) struct Path {
    /// In a policy's syntax, where `{name}` stands for one segment.
    text: String,
    lowercase: String,
    pub(super) is_prefix: bool,
    /// Whether Kong holds it as a regular expression, which ranks above any prefix.
    pub(super) is_regex: bool,
    /// If false, the true path was not understood, and matches only some of what this does.
    pub(super) is_understood: bool,
}

impl Path {
    fn new(text: &str, is_prefix: bool) -> Self {
        let lowercase = text.to_ascii_lowercase();
        Self { text: text.into(), lowercase, is_prefix, is_regex: false, is_understood: true }
    }

    pub(super) fn everything() -> Self {
        Self::new("/", true)
    }

    /// A path that is known only to start with `stem`.
    pub(super) fn somewhere_under(stem: &str) -> Self {
        let stem = if is_literal(stem) { stem } else { "/" };
        Self { is_understood: false, ..Self::new(stem, true) }
    }

    /// A path in which no character is special.
    pub(super) fn literal(text: &str, is_prefix: bool) -> Self {
        if is_literal(text) {
            return Self::new(text, is_prefix);
        }
        Self::somewhere_under(text.split(['*', ':', '{', '$']).next().unwrap_or_default())
    }

    /// A regular expression of Kong's, which is anchored at the start. Only plain text is
    /// understood, with or without a final `$`.
    pub(super) fn regex(source: &str) -> Self {
        let mut rest = source.strip_prefix('^').unwrap_or(source).chars();
        let mut stem = String::new();
        let path = loop {
            match rest.next() {
                None => break Self::literal(&stem, true),
                Some('$') if rest.as_str().is_empty() => break Self::literal(&stem, false),
                Some('\\') if rest.as_str().starts_with(['.', '-', '/']) => {
                    stem.extend(rest.next())
                }
                Some(c) if c.is_ascii_alphanumeric() || "/-_~:@,;=".contains(c) => stem.push(c),
                Some(_) if source.contains('|') => break Self::somewhere_under("/"),
                Some(c) => {
                    // These make the character before them optional.
                    if matches!(c, '?' | '*' | '{') {
                        stem.pop();
                    }
                    break Self::somewhere_under(&stem);
                }
            }
        };
        Self { is_regex: true, ..path }
    }

    /// APISIX's `uri`: exact unless it ends in `*` or `*name`, with `:name` for one segment.
    pub(super) fn uri(uri: &str) -> Self {
        let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let (stem, is_prefix) = match uri.split_once('*') {
            Some((stem, name)) if is_name(name) => (stem, true),
            _ => (uri, false),
        };
        let segments = stem.split('/').map(|segment| match segment.strip_prefix(':') {
            Some(name) if !name.is_empty() && is_name(name) => format!("{{{name}}}"),
            _ => segment.into(),
        });
        let text = segments.collect::<Vec<_>>().join("/");
        let is_valid = is_literal(&stem.replace("/:", "/_"))
            && !text.contains("/:")
            && !(is_prefix && text.ends_with('}'));
        if is_valid { Self::new(&text, is_prefix) } else { Self::literal(uri, false) }
    }

    /// Kubernetes' `Exact`, as Kong's controller writes it.
    pub(super) fn exact(text: &str) -> Self {
        Self { is_regex: true, ..Self::literal(text, false) }
    }

    /// Kubernetes' prefix of whole segments: `/api` covers `/api/1`, and not `/apiary`.
    pub(super) fn segment_prefix(text: &str) -> Vec<Self> {
        match text.trim_end_matches('/') {
            "" => vec![Self::everything()],
            stem => vec![Self::exact(stem), Self::literal(&format!("{stem}/"), true)],
        }
    }

    /// For a path that may or may not be a regular expression.
    pub(super) fn in_doubt(&self) -> Self {
        Self::somewhere_under(&self.text)
    }

    /// What a rule lists to match it.
    pub(super) fn patterns(&self) -> impl Iterator<Item = String> {
        let rest = self.is_prefix.then(|| format!("{}{{*rest}}", self.text));
        [self.text.clone()].into_iter().chain(rest)
    }

    pub(super) fn is_everything(&self) -> bool {
        self.is_prefix && self.text == "/"
    }

    pub(super) fn has_parameter(&self) -> bool {
        self.text.contains('{')
    }

    /// The length of the text before any parameter.
    pub(super) fn fixed_len(&self) -> usize {
        self.text.find('{').unwrap_or(self.text.len())
    }

    /// An `except` must match the path as it is sent, and clients encode whatever is not ASCII.
    pub(super) fn can_be_excepted(&self) -> bool {
        self.is_understood && self.text.is_ascii()
    }

    /// Whether the gateway could match one request to both.
    pub(super) fn meets(&self, other: &Self) -> bool {
        overlap((&self.text, self.is_prefix), (&other.text, other.is_prefix))
    }

    /// The same for a rule's `paths`, which ignore case and a final slash.
    pub(super) fn meets_loosely(&self, other: &Self) -> bool {
        overlap((&self.lowercase, self.is_prefix), (&other.lowercase, other.is_prefix))
            || self.lowercase.trim_end_matches('/') == other.lowercase.trim_end_matches('/')
    }

    /// Whether it matches all that `other` does.
    pub(super) fn holds(&self, other: &Self) -> bool {
        let (mut mine, mut theirs) = (self.text.split('/').peekable(), other.text.split('/'));
        while let Some(segment) = mine.next() {
            let Some(their) = theirs.next() else { return false };
            if self.is_prefix && mine.peek().is_none() {
                return their.starts_with(segment);
            }
            if their != segment && (!segment.starts_with('{') || their.is_empty()) {
                return false;
            }
        }
        !other.is_prefix && theirs.next().is_none()
    }
}

/// Whether a policy reads `text` as the very same path.
fn is_literal(text: &str) -> bool {
    text.starts_with('/')
        && !text
            .contains(|c: char| c.is_control() || c.is_whitespace() || "*?#{}[]\\$|".contains(c))
        && !["//", "/:", "/./", "/../"].iter().any(|odd| text.contains(odd))
        && !text.ends_with("/.")
        && !text.ends_with("/..")
        && text.matches('/').count() <= MAX_SEGMENTS
}

/// Each argument is a pattern, and whether it is a prefix.
fn overlap((a, a_is_prefix): (&str, bool), (b, b_is_prefix): (&str, bool)) -> bool {
    let (mut a, mut b) = (a.split('/').peekable(), b.split('/').peekable());
    while let (Some(x), Some(y)) = (a.next(), b.next()) {
        let (a_ends, b_ends) = (a.peek().is_none(), b.peek().is_none());
        let (x_is_open, y_is_open) = (a_is_prefix && a_ends, b_is_prefix && b_ends);
        let fits = x == y
            || x.starts_with('{')
            || y.starts_with('{')
            || x_is_open && y.starts_with(x)
            || y_is_open && x.starts_with(y);
        if !fits {
            return false;
        }
        if x_is_open || y_is_open || a_ends && b_ends {
            return true;
        }
    }
    false
}
