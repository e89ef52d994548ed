//! The bound on everything that a client can grow or keep waiting.

use std::time::Duration;

/// URLs handed out and not yet used.
pub const TOKENS: usize = 1000;
/// Connections that have yet to present a token. One more evicts the oldest.
pub const HANDSHAKES: usize = 256;
/// Upgraded connections.
pub const SESSIONS: usize = 4096;
/// Forwarded connections of one session.
pub const FORWARDS_PER_SESSION: usize = 1024;
/// Forwarded connections of all sessions.
pub const FORWARDS: usize = 8192;

/// Bytes in the head of an HTTP request.
pub const HTTP_HEAD: usize = 64 << 10;
/// Bytes in a SPDY control frame, and in its header block once inflated.
pub const CONTROL_FRAME: usize = 8 << 10;
/// Bytes in a WebSocket message. Python's client sends each write, however long, as one.
pub const MESSAGE: usize = 32 << 20;
/// Bytes that wait to be written to a WebSocket, pongs included.
pub const WEBSOCKET_BACKLOG: usize = 1 << 20;
/// Bytes in one terminal size.
pub const SIZE_OBJECT: usize = 1 << 10;

/// Bytes moved at a time.
pub const CHUNK: usize = 64 << 10;
/// Bytes moved at a time while little flows, or while the memory budget has no room for a chunk.
pub const SIP: usize = 4 << 10;
/// The memory that a session takes, apart from chunks and long messages.
pub const SESSION_MEMORY: usize = 320 << 10;
/// The memory that a forwarded connection takes, with queues of [`SIP`]s.
pub const FORWARD_MEMORY: usize = 48 << 10;
/// Chunks that wait for one process or forwarded connection.
pub const CHUNKS_IN: usize = 8;
/// Chunks that wait for one client.
pub const CHUNKS_OUT: usize = 4;
/// Frames of any type that wait for one client.
pub const FRAMES_OUT: usize = 1024;

/// How long the memory for a chunk is kept while its source is silent.
pub const LULL: Duration = Duration::from_millis(100);
/// How long a URL is valid.
pub const TOKEN_LIFE: Duration = Duration::from_secs(60);
/// How long a connection may take to present its token.
pub const HANDSHAKE: Duration = Duration::from_secs(10);
/// How long a client may take to open its streams, and a pod to accept a connection.
pub const SETUP: Duration = Duration::from_secs(30);
/// How long a command with a terminal waits for its first size.
pub const FIRST_SIZE: Duration = Duration::from_millis(100);
/// How long a session may pass no frame in either direction.
pub const IDLE: Duration = Duration::from_secs(4 * 60 * 60);
/// How often a client is probed while its input is held up.
pub const PROBE: Duration = Duration::from_millis(500);
/// How long input already received may take to be delivered once its sender has left.
pub const LAST_INPUT: Duration = Duration::from_secs(2);
/// How long after the last frame the client is left to close the connection first.
pub const LINGER: Duration = Duration::from_secs(30);
