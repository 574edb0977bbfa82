// The publisher's Ed25519 key. It is stored only in this page's memory and in the downloaded key file.

const ALGORITHM = "Ed25519";
const BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz";
const ED25519_MULTICODEC = 0xed01n;
const MAX_KEY_FILE_BYTES = 16 * 1024;

export function toBase64url(bytes) {
  const binary = Array.from(new Uint8Array(bytes), (byte) => String.fromCharCode(byte)).join("");
  return btoa(binary).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
}

export function fromBase64url(text) {
  return Uint8Array.from(atob(text.replaceAll("-", "+").replaceAll("_", "/")), (c) => c.charCodeAt(0));
}

function encodeDidKey(publicBytes) {
  let number = publicBytes.reduce((sum, byte) => (sum << 8n) | BigInt(byte), ED25519_MULTICODEC);
  let digits = "";
  for (; number > 0n; number /= 58n) digits = BASE58[number % 58n] + digits;
  return `did:key:z${digits}`;
}

async function importSigningKey({ kty, crv, x, d }) {
  const privateKey = await crypto.subtle.importKey("jwk", { kty, crv, x, d }, ALGORITHM, false, ["sign"]);
  return { did: encodeDidKey(fromBase64url(x)), sign: (bytes) => crypto.subtle.sign(ALGORITHM, privateKey, bytes) };
}

/** Return a new `key` and the `text` of its key file, a JWK that the CLI also reads. */
export async function generateKey() {
  const pair = await crypto.subtle.generateKey(ALGORITHM, true, ["sign", "verify"]);
  const jwk = await crypto.subtle.exportKey("jwk", pair.privateKey);
  return { key: await importSigningKey(jwk), text: JSON.stringify(jwk, ["kty", "crv", "x", "d"]) + "\n" };
}

export async function readKeyFile(file) {
  try {
    return await importSigningKey(JSON.parse(await file.slice(0, MAX_KEY_FILE_BYTES).text()));
  } catch {
    throw new Error(`${file.name} is not a key file, or has been edited. Yours is probably named firsthop-key.jwk.`);
  }
}

/** Show #signing if WebCrypto supports Ed25519 in this context, and otherwise the matching notice. */
export async function revealIfSupported() {
  const reason = !isSecureContext ? "insecure" : await generateKey().then(() => null, () => "unsupported");
  document.getElementById(reason ?? "signing").hidden = false;
}
