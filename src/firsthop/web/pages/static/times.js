// Formats RFC 3339 timestamps in the visitor's locale and time zone.

const TIMESTAMP = /\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ/g;
const { format } = new Intl.DateTimeFormat(undefined, {
  year: "numeric", month: "short", day: "numeric", hour: "numeric", minute: "2-digit", timeZoneName: "short",
});

export const formatTime = (timestamp) => (Number.isNaN(Date.parse(timestamp)) ? timestamp : format(new Date(timestamp)));

export const formatTimestamps = (text) => text.replace(TIMESTAMP, formatTime);
