//! Wall-clock time as Unix nanoseconds, and as RFC 3339 text, and which boot this is.

use std::time::{SystemTime, UNIX_EPOCH};

/// The time now, in nanoseconds since 1970.
pub fn now() -> i64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    i64::try_from(since.as_nanos()).unwrap_or(i64::MAX)
}

/// The kernel's id of this boot. Pids and start times mean something only beside it.
pub fn boot_id() -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}

/// Formats a time in UTC with nine decimals, always 30 bytes long.
pub fn rfc3339(unix_nanos: i64) -> String {
    let (seconds, nanos) =
        (unix_nanos.div_euclid(1_000_000_000), unix_nanos.rem_euclid(1_000_000_000));
    let (days, time) = (seconds.div_euclid(86_400), seconds.rem_euclid(86_400));
    // Counted from 1 March 1600, a leap day is the last day of its year, its 4 years and its 400.
    let days = days + 135_080;
    let (era, days) = (days / 146_097, days % 146_097);
    let century = (days / 36_524).min(3);
    let days = days - century * 36_524;
    let (cycle, days) = (days / 1461, days % 1461);
    let years = (days / 365).min(3);
    let day_of_year = days - years * 365;
    let month = (5 * day_of_year + 2) / 153;
    let day = day_of_year - (153 * month + 2) / 5 + 1;
    let year = 1600 + era * 400 + century * 100 + cycle * 4 + years + month / 10;
    let month = (month + 2) % 12 + 1;
    let (hour, minute, second) = (time / 3600, time / 60 % 60, time % 60);
    format!("{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}.{nanos:09}Z")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_around_leap_days_are_right() {
        for (seconds, text) in [
            (0, "1970-01-01T00:00:00"),
            (951_868_799, "2000-02-29T23:59:59"),
            (1_709_251_200, "2024-03-01T00:00:00"),
            (1_798_761_599, "2026-12-31T23:59:59"),
            (4_107_542_399, "2100-02-28T23:59:59"),
            (4_107_542_400, "2100-03-01T00:00:00"),
        ] {
            assert_eq!(rfc3339(seconds * 1_000_000_000 + 7), format!("{text}.000000007Z"));
        }
    }
}
