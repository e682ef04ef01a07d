//! Reads the fields of a document whose shape is not guaranteed.

use serde_json::Value;

/// Dumps write an unused field as null, `[]` or `{}`.
pub(super) fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

/// The items of a list, or one that stands alone.
pub(super) fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        _ if is_set(value) => std::slice::from_ref(value),
        _ => &[],
    }
}

/// The fields that are set.
pub(super) fn entries(value: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let fields = value.as_object().into_iter().flatten();
    fields.filter(|(_, value)| is_set(value)).map(|(name, value)| (name.as_str(), value))
}

/// Anything but a string comes as JSON, so that a misshapen condition is refused and not skipped.
pub(super) fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

pub(super) fn texts(value: &Value) -> Vec<String> {
    items(value).iter().map(text).collect()
}

/// `names` is separated by spaces, here and below.
pub(super) fn is_among(name: &str, names: &str) -> bool {
    names.split_whitespace().any(|it| it == name)
}

pub(super) fn has_any(value: &Value, names: &str) -> bool {
    names.split_whitespace().any(|name| is_set(&value[name]))
}

/// The fields that are set, and are not among `known`.
pub(super) fn unknown<'a>(value: &'a Value, known: &str) -> Vec<&'a str> {
    entries(value).map(|(name, _)| name).filter(|name| !is_among(name, known)).collect()
}

/// The names that an entity goes by, the most readable first.
pub(super) fn names(entity: &Value) -> Vec<String> {
    let given = ["name", "username", "id"].map(|field| &entity[field]);
    given.into_iter().filter(|it| it.is_string() || it.is_number()).map(text).collect()
}

pub(super) fn name(entity: &Value) -> String {
    names(entity).into_iter().next().unwrap_or_else(|| "unnamed".into())
}

/// `None` if it is neither true nor false. It may be in quotes.
pub(super) fn switch(value: &Value, default: bool) -> Option<bool> {
    if value.is_null() { Some(default) } else { text(value).parse().ok() }
}

/// 0 if it is absent, and `None` if it is not a whole number.
pub(super) fn integer(value: &Value) -> Option<i64> {
    if value.is_null() { Some(0) } else { text(value).parse().ok() }
}
