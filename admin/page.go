package admin

import (
	"bytes"
	"embed"
	"fmt"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"
)

//go:embed assets
var assets embed.FS

// The system's table of types cannot be trusted with modules, which a browser refuses under any other.
var assetTypes = map[string]string{
	".html": "text/html; charset=utf-8", ".css": "text/css; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".svg": "image/svg+xml",
}

func (r *request) page() (any, error) {
	// The page's links are relative, so that it works under any prefix. They need it to end in a slash.
	if asked, _, _ := strings.Cut(r.RequestURI, "?"); r.URL.Path == "" && asked != "" && !strings.HasSuffix(asked, "/") {
		r.w.Header().Set("Location", "./"+path.Base(asked)+"/")
		return status(http.StatusFound), nil
	}
	return nil, r.serveFile("index.html")
}

func (r *request) asset() (any, error) { return nil, r.serveFile(r.path["name"]) }

func (r *request) serveFile(name string) error {
	data, err := assets.ReadFile("assets/" + name)
	if err != nil {
		return errNotFound
	}
	header := r.w.Header()
	header.Set("Content-Type", assetTypes[path.Ext(name)])
	header.Set("Cache-Control", "private, no-cache")
	header.Set("ETag", fmt.Sprintf(`"%x"`, xxhash.Sum64(data)))
	http.ServeContent(r.w, r.Request, name, time.Time{}, bytes.NewReader(data))
	return nil
}
