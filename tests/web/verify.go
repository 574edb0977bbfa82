// Checks a served log with Go's sumdb/note and sumdb/tlog: verify LOG_URL VERIFIER_KEY [EARLIER_CHECKPOINT]...
package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

func checkError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	checkError(err)
	return value
}

type logClient string

func (url logClient) fetchPath(path string) []byte {
	response := must(http.Get(string(url) + "/" + path))
	defer response.Body.Close()
	if response.StatusCode != 200 {
		log.Fatal(path, ": ", response.Status)
	}
	return must(io.ReadAll(response.Body))
}

// Go's paths name the tile height, and call entries "data".
func (url logClient) fetchTile(tile tlog.Tile) []byte {
	return url.fetchPath(strings.NewReplacer("tile/8/data", "tile/entries", "tile/8", "tile").Replace(tile.Path()))
}

func (logClient) Height() int                     { return 8 }
func (logClient) SaveTiles([]tlog.Tile, [][]byte) {}

func (url logClient) ReadTiles(tiles []tlog.Tile) (data [][]byte, err error) {
	for _, tile := range tiles {
		data = append(data, url.fetchTile(tile))
	}
	return
}

func verifyCheckpoint(signed []byte, verifier note.Verifier) tlog.Tree {
	lines := strings.Split(must(note.Open(signed, note.VerifierList(verifier))).Text, "\n")
	return tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
}

func fetchEntries(url logClient, size int64) (records [][]byte) {
	for _, tile := range tlog.NewTiles(8, 0, size) {
		if tile.L == 0 && (tile.W == 256 || int64(tile.W) == size%256) {
			tile.L = -1
			for data := url.fetchTile(tile); len(data) > 0; {
				end := 2 + int(binary.BigEndian.Uint16(data))
				records, data = append(records, data[2:end]), data[end:]
			}
		}
	}
	return
}

func computeRoot(records [][]byte) tlog.Hash {
	var stored []tlog.Hash
	reader := tlog.HashReaderFunc(func(indexes []int64) (hashes []tlog.Hash, err error) {
		for _, index := range indexes {
			hashes = append(hashes, stored[index])
		}
		return
	})
	for leafIndex, record := range records {
		stored = append(stored, must(tlog.StoredHashes(int64(leafIndex), record, reader))...)
	}
	return must(tlog.TreeHash(int64(len(records)), reader))
}

func main() {
	url, verifier := logClient(os.Args[1]), must(note.NewVerifier(os.Args[2]))
	tree := verifyCheckpoint(url.fetchPath("checkpoint"), verifier)
	records, tiles := fetchEntries(url, tree.N), tlog.TileHashReader(tree, url)
	if computeRoot(records) != tree.Hash {
		log.Fatal("the entries do not hash to the checkpoint")
	}
	for _, leafIndex := range []int64{0, tree.N / 3, tree.N / 2, tree.N - 1} {
		proof := must(tlog.ProveRecord(tree.N, leafIndex, tiles))
		checkError(tlog.CheckRecord(proof, tree.N, tree.Hash, leafIndex, tlog.RecordHash(records[leafIndex])))
	}
	for _, signed := range os.Args[3:] {
		old := verifyCheckpoint([]byte(signed), verifier)
		checkError(tlog.CheckTree(must(tlog.ProveTree(tree.N, old.N, tiles)), tree.N, tree.Hash, old.N, old.Hash))
	}
	fmt.Println(tree.N)
}
